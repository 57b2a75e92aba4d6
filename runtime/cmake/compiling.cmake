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
if(NOT processor STREQUAL x86_64)
  set(instruction_sets portable)
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${flags_all}>")
if(COMPRESSPROJ_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=${COMPRESSPROJ_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${COMPRESSPROJ_SANITIZE})
endif()

# Adds to a list of sources one that compiles `file` into the namespace `space`, with further flags.
# One source for each build keeps all the objects in one list.
function(compressproj_add_build list file space)
  string(MAKE_C_IDENTIFIER ${file}_${space} source)
  set(source ${PROJECT_BINARY_DIR}/${source}.cc)
  file(CONFIGURE OUTPUT ${source} CONTENT "#include \"${file}\"\n")
  set_source_files_properties(${source} PROPERTIES
    COMPILE_OPTIONS "${ARGN}" COMPILE_DEFINITIONS COMPRESSPROJ_ISA=${space})
  set(${list} ${${list}} ${source} PARENT_SCOPE)
endfunction()

# Compiles some folders of src, and sets <name>_OBJECTS to the objects in their order of linking.
function(compressproj_objects name)
  cmake_parse_arguments(PARSE_ARGV 1 given "" EACH_INSTRUCTION_SET FOLDERS)
  list(TRANSFORM given_FOLDERS REPLACE ".+" "src/\\0/*.cc")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${given_FOLDERS})
  list(FILTER sources EXCLUDE REGEX "/int8/kernels.cc$")
  if(given_EACH_INSTRUCTION_SET)
    list(REMOVE_ITEM sources ${PROJECT_SOURCE_DIR}/src/${given_EACH_INSTRUCTION_SET})
    foreach(each IN LISTS instruction_sets)
      compressproj_add_build(sources ${given_EACH_INSTRUCTION_SET} ${each} ${flags_${each}})
    endforeach()
  endif()
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${sources})
  target_include_directories(${name} PRIVATE src include)
  set(${name}_OBJECTS $<TARGET_OBJECTS:${name}> PARENT_SCOPE)
endfunction()

# Compiles int8/kernels.cc as int8/flags.txt says, and sets <name>_OBJECTS.
function(compressproj_int8_objects name)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS src/int8/flags.txt)
  file(STRINGS src/int8/flags.txt lines REGEX "^(any|${processor}) ")
  foreach(line IN LISTS lines)
    string(REGEX MATCH " ([a-z0-9_]+):(.*)" line "${line}")
    separate_arguments(flags UNIX_COMMAND "${CMAKE_MATCH_2}")
    compressproj_add_build(sources int8/kernels.cc int8_${CMAKE_MATCH_1} ${flags} -ffp-contract=off
      -DCOMPRESSPROJ_ISA_NAME="${CMAKE_MATCH_1}")
  endforeach()
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${sources})
  target_include_directories(${name} PRIVATE src)
  set(${name}_OBJECTS $<TARGET_OBJECTS:${name}> PARENT_SCOPE)
endfunction()
