# The C library, shared and static, and the files by which find_package and pkg-config know it.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(compressproj SHARED ${runtime_objects})
add_library(compressproj_static STATIC ${runtime_objects})
foreach(library compressproj compressproj_static)
  add_library(compressproj::${library} ALIAS ${library})
  set_target_properties(${library} PROPERTIES OUTPUT_NAME compressproj LINKER_LANGUAGE CXX)
  target_include_directories(${library} INTERFACE
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
endforeach()
set_target_properties(compressproj PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
target_link_options(compressproj PRIVATE ${linking})

if(WIN32)
  # This says what the DLL exports. MSVC's `lib /def:compressproj.def` makes an import library of it.
  list(JOIN functions "\n" lines)
  file(CONFIGURE OUTPUT compressproj.def CONTENT "LIBRARY compressproj.dll\nEXPORTS\n${lines}\n")
  target_sources(compressproj PRIVATE ${PROJECT_BINARY_DIR}/compressproj.def)
  set_target_properties(compressproj PROPERTIES PREFIX "")
  install(FILES ${PROJECT_BINARY_DIR}/compressproj.def TYPE LIB)
elseif(CMAKE_SYSTEM_NAME STREQUAL Linux)
  # Otherwise the library would export the standard library's templates too.
  file(CONFIGURE OUTPUT exported.map CONTENT "{ global: cprt_*; local: *; };\n")
  target_link_options(compressproj PRIVATE LINKER:--version-script=${PROJECT_BINARY_DIR}/exported.map)
endif()

# A program in C must be told of the C++ library.
set(standard_libraries ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(FILTER standard_libraries INCLUDE REGEX "c\\+\\+|^m$")
list(TRANSFORM standard_libraries PREPEND -l)
target_link_libraries(compressproj_static INTERFACE ${standard_libraries} -pthread)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/compressproj)
install(TARGETS compressproj compressproj_static EXPORT compressproj)
install(FILES include/compressproj.h TYPE INCLUDE)
install(EXPORT compressproj NAMESPACE compressproj:: FILE compressproj-config.cmake DESTINATION ${package})
write_basic_package_version_file(compressproj-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/compressproj-config-version.cmake DESTINATION ${package})

# The paths are relative to the file itself, so the prefix may be chosen as late as --install.
file(RELATIVE_PATH to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN standard_libraries " " standard_libraries)
configure_file(cmake/compressproj.pc.in compressproj.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/compressproj.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
