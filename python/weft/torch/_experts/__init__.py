"""Expert parallelism: tokens go to the ranks that hold their experts, and come back."""
