"""Sort tokens into the slots of their experts, and sum the experts' results for each token."""
