"""tilewise inside other libraries. Importing a module registers it there."""
