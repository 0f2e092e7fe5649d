"""Reading what `torch.save` writes, without PyTorch."""
