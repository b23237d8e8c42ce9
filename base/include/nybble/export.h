#ifndef NYBBLE_EXPORT_H_
#define NYBBLE_EXPORT_H_

// Marks what the shared libraries export. Everything else has hidden visibility.
#define NYBBLE_API __attribute__((visibility("default")))

#endif  // NYBBLE_EXPORT_H_
