# compressproj.wasm, and compressproj.mjs: Emscripten's loader for it, followed by js/interface.js.
set(interface ${PROJECT_SOURCE_DIR}/js/interface.js)

# JavaScript reads the files and the clock itself.
set(exported ${functions} malloc free)
list(REMOVE_ITEM exported cprt_load_file cprt_run_timed cprt_operation cprt_operation_count)
list(JOIN exported ",_" exported)

add_executable(compressproj ${runtime_objects})
set_target_properties(compressproj PROPERTIES SUFFIX .mjs LINKER_LANGUAGE CXX LINK_DEPENDS ${interface})
# The loader for `web` imports nothing, so it also runs in Node and in an AudioWorklet.
target_link_options(compressproj PRIVATE ${linking} --no-entry --extern-post-js=${interface}
  -Wl,--strip-debug,--compress-relocations
  -sENVIRONMENT=web -sFILESYSTEM=0 -sEXPORT_NAME=instantiate -sINCOMING_MODULE_JS_API=wasmBinary,locateFile
  -sEXPORTED_FUNCTIONS=_${exported} -sEXPORTED_RUNTIME_METHODS=UTF8ToString,HEAPU8)
install(FILES $<TARGET_FILE:compressproj> ${PROJECT_BINARY_DIR}/compressproj.wasm js/compressproj.d.mts
  DESTINATION .)
