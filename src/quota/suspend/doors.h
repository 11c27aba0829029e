// What gate.cc and doors.S agree on.
#pragma once

// Driver 595 has some 740 functions.
#define GPUSLICE_DOOR_COUNT 1536
#define GPUSLICE_STUB_SIZE 16
#define GPUSLICE_DOOR_SIZE 16
// Within a door, of a word whose top bit sends every call to gpuslice_gate_attend.
#define GPUSLICE_DOOR_ATTENTION 8
