"""The three verbs, each running the stages in order."""
