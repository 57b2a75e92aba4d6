cmake_minimum_required(VERSION 3.20)
project(compressproj VERSION 0.2.0 LANGUAGES C CXX)

option(COMPRESSPROJ_TESTS "Build the tests" OFF)
option(COMPRESSPROJ_PYTHON "Build the Python extension in place of the C libraries" OFF)
set(COMPRESSPROJ_SANITIZE "" CACHE STRING "What to pass to -fsanitize, such as thread")

include(cmake/compiling.cmake)

compressproj_objects(compressproj_base FOLDERS base)
compressproj_objects(compressproj_model FOLDERS model fetches int8 inference EACH_INSTRUCTION_SET inference/kernels.cc)
compressproj_int8_objects(compressproj_int8)
set(runtime_objects ${compressproj_base_OBJECTS} ${compressproj_model_OBJECTS} ${compressproj_int8_OBJECTS})

if(COMPRESSPROJ_PYTHON)
  include(cmake/python.cmake)
else()
  include(cmake/libraries.cmake)
endif()
if(COMPRESSPROJ_TESTS)
  enable_testing()
  include(cmake/tests.cmake)
endif()
