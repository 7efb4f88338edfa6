"""The jobs that users ask for."""
