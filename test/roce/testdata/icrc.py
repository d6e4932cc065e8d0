"""Has scapy compute the ICRC of each RoCE packet of a capture, and compares them."""

import sys

from scapy.contrib.roce import BTH
from scapy.layers.inet import IP
from scapy.layers.l2 import Ether
from scapy.utils import RawPcapReader


def main(path: str) -> None:
    right = wrong = 0
    for frame, _ in RawPcapReader(path):
        packet = Ether(frame)[IP]
        sent = bytes(packet)
        packet[BTH].icrc = None
        if bytes(packet)[-4:] == sent[-4:]:
            right += 1
        else:
            wrong += 1
    print(f"{right} right, {wrong} wrong")


main(sys.argv[1])
