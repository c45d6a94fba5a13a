"""From a model and the rule table to a plan: per node a path and a reason, per tensor a range to share."""
