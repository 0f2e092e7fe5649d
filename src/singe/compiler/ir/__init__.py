"""The compiler's own data: index maps, lowered ops and stages. It knows no CPU."""
