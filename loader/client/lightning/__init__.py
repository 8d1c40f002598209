"""What makes a resume under Lightning exact."""
