# The extension of compressproj_runtime. Both pyproject.toml here and the project's setup.py use it.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

Python_add_library(_native MODULE WITH_SOABI python/native.cc)
target_include_directories(_native PRIVATE include)
target_compile_options(_native PRIVATE -O2 -DNDEBUG)

# Objects among a target's sources are linked first, so these come through a library.
add_library(compressproj_static STATIC ${runtime_objects})
set_target_properties(compressproj_static PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(_native PRIVATE pybind11::headers compressproj_static ${linking})
install(TARGETS _native DESTINATION compressproj_runtime COMPONENT python)
