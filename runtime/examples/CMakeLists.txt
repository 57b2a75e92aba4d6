# Builds against an installed copy: cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.20)
project(stream_wav LANGUAGES C)

find_package(compressproj REQUIRED)

add_executable(stream_wav stream_wav.c)
target_link_libraries(stream_wav PRIVATE compressproj::compressproj m)

add_executable(stream_wav_static stream_wav.c)
target_link_libraries(stream_wav_static PRIVATE compressproj::compressproj_static)
