"""Models and their likelihoods. They know nothing of other sites."""
