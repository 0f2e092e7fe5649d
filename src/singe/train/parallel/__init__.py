"""Training on shares of each batch: on several devices, in several processes, or both."""
