"""The keeper itself. It is run by path on the ranks' interpreter, which need not have ftrun.

Its standard input is a socket to the agent. Each message there brings a listening socket, on which the keeper then
serves a new, empty store. It sends a byte whenever it is ready for the next.
"""

import gc
import resource
import signal
import socket
from functools import partial


def main() -> None:
    # A scheduler signals every process of the job, and ranks that then save may need the store.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.disable()  # ranks are waiting, and collecting would take a fifth of the import's time
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    agent, stores = socket.socket(fileno=0), list[TCPStore]()
    while agent.send(b".") and (fds := socket.recv_fds(agent, 1, 1)[1]):
        stores.clear()  # first, since the port may be the same
        listener = socket.socket(fileno=fds[0])
        address, port = listener.getsockname()[:2]
        own_address = "127.0.0.1" if address in ("::", "0.0.0.0") else address
        serve = partial(TCPStore, own_address, port, is_master=True, wait_for_workers=False)
        fd = listener.detach()
        try:
            stores.append(serve(master_listen_fd=fd))
        except NotImplementedError:  # in torch 2.6, only the older server takes a socket that is listening already
            stores.append(serve(master_listen_fd=fd, use_libuv=False))


if __name__ == "__main__":
    main()
