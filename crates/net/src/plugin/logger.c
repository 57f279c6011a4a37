// The logger that a plugin is given. Stable Rust cannot define a variadic function.
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

typedef void (*Sink)(int level, const char* text);
typedef void (*Logger)(int level, unsigned long subsystems, const char* file, int line, const char* format,
                       ...);

static _Atomic(Sink) sink;

static void format_line(int level, unsigned long subsystems, const char* file, int line, const char* format,
                        ...) {
  (void)subsystems, (void)file, (void)line;
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  atomic_load (&sink)(level, text);
}

Logger unisono_plugin_logger(Sink lines) {
  atomic_store(&sink, lines);
  return format_line;
}
