# Each file tests/*_test.c or .cc is a program. It is given the folder of the stored model files.
add_library(compressproj_all STATIC ${runtime_objects} ${compressproj_engine_OBJECTS})
set_target_properties(compressproj_all PROPERTIES LINKER_LANGUAGE CXX)
target_include_directories(compressproj_all INTERFACE src include)
target_link_options(compressproj_all INTERFACE ${linking})

file(GLOB tests CONFIGURE_DEPENDS tests/*_test.c tests/*_test.cc)
if(EMSCRIPTEN)
  # Node runs these, on the machine's files. The others start threads, or test the training kernels.
  list(FILTER tests INCLUDE REGEX "/(api|int8|products)_test")
  target_link_options(compressproj_all INTERFACE -sNODERAWFS)
endif()
foreach(source IN LISTS tests)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE compressproj_all)
  add_test(NAME ${name} COMMAND ${name} ${PROJECT_SOURCE_DIR}/tests/stored)
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endforeach()

# This one is not linked to the library. It opens the shared one, as the host of a plug-in does.
if(CMAKE_SYSTEM_NAME STREQUAL Linux AND TARGET compressproj)
  add_executable(unloading tests/unloading.c)
  target_include_directories(unloading PRIVATE include)
  target_link_libraries(unloading PRIVATE ${CMAKE_DL_LIBS})
  add_test(NAME unloading COMMAND unloading $<TARGET_FILE:compressproj>
    ${PROJECT_SOURCE_DIR}/tests/stored/structures.cprt)
endif()

add_executable(products_benchmark tests/products_benchmark.cc)
target_link_libraries(products_benchmark PRIVATE compressproj_all)

# Few processors have AVX-VNNI, and emulators lack it. With SIMDe, any that has AVX2 tests its kernels.
find_path(SIMDE simde/x86/avx512/dpbusd.h)
if(SIMDE AND processor STREQUAL x86_64 AND NOT CMAKE_CROSSCOMPILING)
  compressproj_add_build(emulated int8/kernels.cc int8_emulated -mavx2 -ffp-contract=off -Wno-psabi
    -include ${PROJECT_SOURCE_DIR}/tests/emulated_avx_vnni.h -DCOMPRESSPROJ_ISA_NAME="avx_vnni_by_simde")
  target_sources(int8_test PRIVATE ${emulated})
  target_compile_definitions(int8_test PRIVATE COMPRESSPROJ_EMULATED_AVX_VNNI)
endif()

if(COMPRESSPROJ_SANITIZE MATCHES fuzzer)
  add_executable(fuzz_loader tests/fuzz_loader.cc)
  target_link_libraries(fuzz_loader PRIVATE compressproj_static -fsanitize=fuzzer)
  target_include_directories(fuzz_loader PRIVATE src)
endif()
