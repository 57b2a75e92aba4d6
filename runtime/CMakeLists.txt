cmake_minimum_required(VERSION 3.20)
project(compressproj_runtime LANGUAGES CXX)

set(COMPRESSPROJ_SANITIZE "" CACHE STRING "What to pass to -fsanitize, such as thread")
option(COMPRESSPROJ_TESTS "Build the tests" ON)

# Each line "name: flags" of flags.txt becomes the list flags_<name>. That file says how the
# sources are compiled, and why their order matters.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS src/flags.txt)
file(STRINGS src/flags.txt lines REGEX "^[a-z0-9]+:")
foreach(line IN LISTS lines)
  string(REGEX MATCH "^([a-z0-9]+):(.*)" line "${line}")
  list(APPEND instruction_sets ${CMAKE_MATCH_1})
  separate_arguments(flags_${CMAKE_MATCH_1} UNIX_COMMAND "${CMAKE_MATCH_2}")
endforeach()
list(REMOVE_ITEM instruction_sets all)
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(instruction_sets portable)
endif()

add_compile_options(${flags_all})
if(COMPRESSPROJ_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=${COMPRESSPROJ_SANITIZE} -fno-sanitize-recover=all)
endif()

# One file for each build of engine.cc keeps all the objects in one list, and so in their order.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
list(FILTER sources EXCLUDE REGEX "/engine/engine\\.cc$")
foreach(name IN LISTS instruction_sets)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/engine_${name}.cc)
  file(CONFIGURE OUTPUT ${source} CONTENT "#include \"engine/engine.cc\"\n")
  set_source_files_properties(${source} PROPERTIES
    COMPILE_OPTIONS "${flags_${name}}" COMPILE_DEFINITIONS COMPRESSPROJ_ISA=${name})
  list(APPEND sources ${source})
endforeach()

add_library(compressproj_engine STATIC ${sources})
target_include_directories(compressproj_engine PUBLIC src)
target_link_options(compressproj_engine INTERFACE -pthread
  $<$<BOOL:${COMPRESSPROJ_SANITIZE}>:-fsanitize=${COMPRESSPROJ_SANITIZE}>)

if(COMPRESSPROJ_TESTS)
  enable_testing()
  file(GLOB tests CONFIGURE_DEPENDS tests/*_test.cc)
  foreach(source IN LISTS tests)
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE compressproj_engine)
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES TIMEOUT 600)
  endforeach()
endif()
