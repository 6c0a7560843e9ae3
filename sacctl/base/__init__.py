"""What every part uses: errors, text, durations and the declaration of options."""
