"""The `torch.distributed` back end. `process_group` registers it, and `backend` has its calls."""
