# The .deb and the .rpm. packaging/dist sets the variables, and runs nfpm beside the folder root.
name: gords
arch: amd64
version: ${VERSION}
version_schema: none
section: net
priority: optional
maintainer: The gords project
license: Apache-2.0
description: |-
  Reliable Datagram Sockets (RDS) in user space
  The daemon rdsd, rds-run for programs that were written for the kernel's RDS,
  and the tools gords-info, gords-ping and gords-stress.

contents:
  - {src: root/usr/bin/*, dst: /usr/bin/}
  - {src: root/usr/lib/gords, dst: /usr/lib/gords, type: tree}
  - {src: root/usr/lib/systemd/system/*, dst: /usr/lib/systemd/system/}
  - {src: root/usr/lib/sysusers.d/*, dst: /usr/lib/sysusers.d/}
  - {src: root/usr/share/man/man1/*, dst: /usr/share/man/man1/}
  - {src: root/usr/share/man/man7/*, dst: /usr/share/man/man7/}
  - {src: root/usr/share/man/man8/*, dst: /usr/share/man/man8/}
  - {src: root/usr/share/doc/gords, dst: /usr/share/doc/gords, type: tree}
  - {src: packaging/rdsd.default, dst: /etc/default/rdsd, type: config|noreplace, file_info: {mode: 0644}}

scripts:
  postinstall: packaging/postinstall
  preremove: packaging/preremove
  postremove: packaging/postremove

deb:
  triggers:
    interest_noawait: [/usr/bin/rds-info, /usr/bin/rds-ping, /usr/bin/rds-stress]
rpm:
  buildhost: localhost

# rdma-core is loaded at run time, and only if it is there.
overrides:
  deb:
    depends: ["libc6 (>= ${GLIBC})", passwd]
    recommends: [libibverbs1, librdmacm1, ibverbs-providers]
  rpm:
    depends: ["libc.so.6(GLIBC_${GLIBC})(64bit)", shadow-utils]
    recommends: [libibverbs, librdmacm]
