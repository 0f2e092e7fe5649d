"""Reading files from `torch.save`, without PyTorch."""
