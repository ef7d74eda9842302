// Compiles its input for the compute capability in its argument. Prints the report, a zero byte and the cubin.
#include <exception>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>

#include "cuda/compiler.h"

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: tilewise_unsanitized_compiler CAPABILITY <SOURCE");
  std::ostringstream source;
  source << std::cin.rdbuf();
  const tilewise::cuda::Compiled compiled = tilewise::cuda::compile(source.str(), std::stoi(argv[1]));
  std::cout << compiled.report << '\0' << compiled.cubin;
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
