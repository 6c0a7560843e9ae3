"""What every part uses: errors, text and durations."""
