// What trial.c needs of a transport. Each function exits if it fails.
#include <stdbool.h>

// The first byte of a message says what the server does with it.
enum { SWALLOW, ECHO, WARMED_UP, FINISHED };

// open_channel calls ready as soon as the other side may start.
void open_channel(bool server, const char *ip, int port, int size);
void send_message(const char *message, int size);
// receive_message returns the message in buf, or in memory that lasts until its next call.
const char *receive_message(char *buf, int size);

void ready(void);
