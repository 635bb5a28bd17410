"""From the ranks' losses to one process's gradients."""
