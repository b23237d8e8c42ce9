#ifndef NYBBLE_VERSION_H_
#define NYBBLE_VERSION_H_

// The build reads it from here.
#define NYBBLE_VERSION "0.1.0"

#endif  // NYBBLE_VERSION_H_
