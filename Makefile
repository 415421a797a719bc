# make install PREFIX=DIR builds the commands into DIR/bin, and the library that
# rds-run preloads into DIR/lib/gords, where it looks for it. DESTDIR is for packagers.
PREFIX ?= /usr/local
GO ?= go
CFLAGS ?= -O2
LIBRARY = $(DESTDIR)$(PREFIX)/lib/gords/librds-run.so

.PHONY: install install-commands install-library

install: install-commands install-library

install-commands:
	$(GO) build -o "$(DESTDIR)$(PREFIX)/bin/" ./cmd/...

# Running programs have the old file mapped, so it is replaced and not written over.
install-library:
	mkdir -p -m 755 "$(DESTDIR)$(PREFIX)/lib" "$(DESTDIR)$(PREFIX)/lib/gords"
	$(CC) $(CFLAGS) -std=gnu11 -Wall -Wextra -Werror -U_FORTIFY_SOURCE -fPIC -fvisibility=hidden -pthread -shared \
		-o "$(LIBRARY).new" cmd/internal/run/preload/library/*.c $(LDFLAGS) -ldl
	chmod 644 "$(LIBRARY).new"
	mv -f "$(LIBRARY).new" "$(LIBRARY)"
