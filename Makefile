# make install PREFIX=DIR   the commands, the library of rds-run, the manual pages and the unit of rdsd
# make dist                 a .deb, an .rpm and tarballs, in dist/
#
# DESTDIR is for packagers. docs/install.md has the rest.
PREFIX ?= /usr/local
GO ?= go
CFLAGS ?= -O2
ROOT = $(DESTDIR)$(PREFIX)
LIBRARY = $(ROOT)/lib/gords/librds-run.so

# Go's own record of the commit is missing from a worktree, and with -buildvcs=false.
COMMIT := $(shell test -e .git && git describe --always --abbrev=12 --exclude='*' --dirty=-modified 2>/dev/null)

.PHONY: install install-commands install-library install-service install-manual dist

# The converter of the manual is a download of its own, which a host with no network may lack.
install: install-commands install-library install-service
	@$(MAKE) --no-print-directory install-manual || echo 'make: all is installed but the manual pages' >&2

install-commands:
	$(GO) build -ldflags '$(GO_LDFLAGS) -X github.com/gords/gords/internal/version.linked=$(COMMIT)' -o "$(ROOT)/bin/" ./cmd/...

# Running programs have the old file mapped, so it is replaced and not written over.
install-library:
	mkdir -p -m 755 "$(ROOT)/lib" "$(ROOT)/lib/gords"
	$(CC) $(CFLAGS) -std=gnu11 -Wall -Wextra -Werror -U_FORTIFY_SOURCE -fPIC -fvisibility=hidden -pthread -shared \
		-o "$(LIBRARY).new" cmd/internal/run/preload/library/*.c $(LDFLAGS) -ldl
	chmod 644 "$(LIBRARY).new"
	mv -f "$(LIBRARY).new" "$(LIBRARY)"

install-service:
	install -D -m 644 cmd/rdsd/rdsd.sysusers "$(ROOT)/lib/sysusers.d/rdsd.conf"
	install -D -m 644 cmd/rdsd/rdsd.service "$(ROOT)/lib/systemd/system/rdsd.service"
	sed -i 's|/usr/local/|$(PREFIX)/|' "$(ROOT)/lib/systemd/system/rdsd.service"

# The converter is a module of its own, so that no program that imports gords depends on it.
install-manual:
	root="$(ROOT)"; case "$$root" in /*) ;; *) root="$$PWD/$$root" ;; esac; \
	GOOS= GOARCH= $(GO) run -C packaging/man . $(MANUAL_FLAGS) ../../docs "$$root/share/man"

dist:
	GO="$(GO)" MAKE="$(MAKE)" packaging/dist
