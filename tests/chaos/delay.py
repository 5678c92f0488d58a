"""Holds back what this network namespace sends to the other hosts, until it is killed. Not every kernel has netem.

Arguments: the addresses to route through the delay, and the seconds.
"""

import asyncio
import fcntl
import os
import socket
import struct
import subprocess
import sys

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000


def main(addresses, delay_s):
    loop, tunnel = asyncio.new_event_loop(), os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tunnel, TUNSETIFF, struct.pack("16sH22x", b"delay0", IFF_TUN | IFF_NO_PI))
    wire = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
    wire.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")

    def hold():
        packet = os.read(tunnel, 2048)
        if packet[0] >> 4 == 4:
            loop.call_later(delay_s, wire.sendto, packet, (socket.inet_ntoa(packet[16:20]), 0))

    loop.add_reader(tunnel, hold)
    subprocess.run(["ip", "link", "set", "delay0", "up", "txqueuelen", "10000"], check=True)
    subprocess.run(["ip", "route", "add", addresses, "dev", "delay0"], check=True)
    print("ready", flush=True)
    loop.run_forever()


main(sys.argv[1], float(sys.argv[2]))
