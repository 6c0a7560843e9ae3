"""`--hold`: setting a failing key's messages aside, and resuming them in order."""
