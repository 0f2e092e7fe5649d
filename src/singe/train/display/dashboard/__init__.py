"""The live dashboard. It needs rich, which is slow to import, so import it late."""
