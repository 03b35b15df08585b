cmake_minimum_required(VERSION 3.25)
project(example LANGUAGES CXX)

find_package(chunktide REQUIRED)

add_executable(example main.cc)
target_link_libraries(example PRIVATE chunktide::chunktide)
