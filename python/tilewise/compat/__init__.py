"""Other libraries' attention functions, served by tilewise. Each module stands in for the library it is named after."""
