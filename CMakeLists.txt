cmake_minimum_required(VERSION 3.18)
project(quantkit LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler was found, so quantkit will use its slow reference back end.")
  return()
endif()
enable_language(CXX)

# Each pip install clears the top CMakeFiles of a build folder that is kept. Objects that lie in a
# folder below outlast that, so `make` compiles them only when they have changed.
add_subdirectory(kernels/cpu)
