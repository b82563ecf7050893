"""From tokens to the slots of their experts, and back."""
