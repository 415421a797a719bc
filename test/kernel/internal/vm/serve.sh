#!/bin/bash
# Sets up a guest, then runs the scripts that the host sends, one to a line in
# base64. The kernel's command line gives GORDS_GUEST, which is 1 or 2.
set -e
export PATH=/opt/gords:/usr/local/bin:/usr/sbin:/usr/bin HOME=/root
ulimit -l unlimited
ulimit -n 65536
# A hardened host forbids the rds module there.
rm -rf /etc/modprobe.d

# eth0 carries what is tested and may be disturbed; eth1 lets tests steer the
# other guest meanwhile. Large frames spare an emulated CPU.
echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad
ip -batch - <<EOF
link set lo up
address add 192.0.2.$GORDS_GUEST/24 dev eth0
address add 2001:db8::$GORDS_GUEST/64 dev eth0
link set eth0 mtu 9000 up
address add 198.51.100.$GORDS_GUEST/24 dev eth1
link set eth1 up
EOF

# soft-roce puts the RDMA device rxe0 on eth0, unless it is there.
cat >/usr/local/bin/soft-roce <<'EOF'
#!/bin/sh -e
if [ ! -d /sys/module/rdma_ucm ]; then
	modprobe -q crc32_generic || true # only older kernels have and need it
	modprobe -a rdma_rxe rdma_ucm
fi
[ -d /sys/class/infiniband/rxe0 ] || rdma link add rxe0 type rxe netdev eth0
# There is no udev to let ordinary users in.
chmod 666 /dev/infiniband/*
EOF
chmod +x /usr/local/bin/soft-roce

until port=$(compgen -G '/dev/vport*'); do sleep 0.1; done
exec 3<>"$port"
set +e
# The port can be opened only once, so scripts get a pipe: /dev/stdout works.
exec 4> >(exec cat >&3)
printf '\036exit 0\n' >&4
while read -r script <&3; do
	bash -e -c "$(base64 -d <<<"$script")" </dev/null >&4 2>&4 3>&- 4>&-
	printf '\036exit %d\n' $? >&4
done
