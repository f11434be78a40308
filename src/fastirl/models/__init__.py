"""Model families. Each implements `fastirl.base`, and none imports another."""
