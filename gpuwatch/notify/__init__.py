"""The alert manager, and the receivers that it sends notifications to."""
