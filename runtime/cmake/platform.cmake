# What differs among processors and systems. It sets `processor`, and `linking`: the options with
# which every library and program is linked.
include(CheckSymbolExists)

if(MSVC)
  message(FATAL_ERROR "The kernels use the vector types of GCC and clang, which MSVC lacks. Build "
    "with MinGW's g++ or clang++ (-G Ninja -DCMAKE_C_COMPILER=gcc -DCMAKE_CXX_COMPILER=g++). A "
    "program that MSVC builds can then load the DLL.")
endif()
if(CMAKE_OSX_ARCHITECTURES MATCHES ";")
  message(FATAL_ERROR "Each processor has its own kernels, so CMAKE_OSX_ARCHITECTURES must name "
    "one, got ${CMAKE_OSX_ARCHITECTURES}. Build for each, and join the libraries with lipo -create.")
endif()

# The compiler is asked, since a Mac that builds for the other processor still names its own.
set(processor other)
foreach(each x86_64 aarch64 wasm)
  check_symbol_exists(__${each}__ stddef.h COMPRESSPROJ_FOR_${each})
  if(COMPRESSPROJ_FOR_${each})
    set(processor ${each})
    break()
  endif()
endforeach()

if(EMSCRIPTEN)
  # Threads would need shared memory, and a page has that only with special headers.
  # Linking at -O2 runs wasm-opt, and conda-forge's is too old for its own Emscripten.
  set(linking -O1 -msimd128 -fwasm-exceptions -sALLOW_MEMORY_GROWTH -sSTACK_SIZE=1MB)
  add_compile_options(-msimd128 -fwasm-exceptions)
  return()
endif()

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(linking -pthread)
add_compile_options(-pthread)

# On Windows, the compiler's own libraries are linked in, so that none has to ship beside the DLL.
if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  list(APPEND linking -static)
  # GCC stores wide vectors on the stack there as if it had aligned it (its bug 54412).
  add_compile_options(-Wa,-muse-unaligned-vector-move)
elseif(MINGW)
  list(APPEND linking -static-libstdc++ -static-libgcc)
endif()
