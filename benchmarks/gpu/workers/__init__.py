"""The programs that list and run a stage's cases. Only these use the card."""
