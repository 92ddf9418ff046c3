cmake_minimum_required(VERSION 3.18)
project(quantkit LANGUAGES NONE)
