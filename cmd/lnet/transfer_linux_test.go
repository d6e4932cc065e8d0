package main

import (
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	recv = "lnet recv $P --timeout 2m --nid $A@tcp "
	send = "lnet send $P --timeout 2m $A@tcp "
)

func TestTransfer(t *testing.T) {
	s := newSite(t)
	s.want("head -c 5000001 /dev/urandom >in", exitOK)
	receiver := s.listen(recv + "-o out")
	s.want(send+"in 2>&1", exitOK, `\Asent 4.77 MiB to $A@tcp in .*B/s\), verified: xxhash \w{16}\n\z`)
	s.ends(receiver, exitOK, `^received 4.77 MiB from 127.0.0.1@tcp`)

	receiver = s.listen(recv + "--nid $B@tcp1 | cat >piped")
	s.want("cat in | "+send+"-q --nid $C@tcp,$D@tcp1", exitOK, `\A\z`)
	s.ends(receiver, exitOK)
	s.want("cmp in out && cmp in piped", exitOK)

	const keys = "ok nid bytes seconds bytes_per_second xxhash error"
	receiver = s.listen(recv + "-o out --json")
	s.wantKeys(s.want(send+"--json </dev/null", exitOK, `"xxhash": "ef46db3751d8e999"`), keys)
	s.wantKeys(s.ends(receiver, exitOK, `"bytes": 0,`), keys)
	s.want("cmp out /dev/null", exitOK)
	s.wantKeys(s.want(send+"--json in", exitFailure, `"ok": false`, "refused"), keys)

	s.listen("lnet serve $P --nid $A@tcp")
	s.want(send+"in", exitFailure, "only 'lnet recv' takes files")
}

func TestTransferThroughARouterWithConfig(t *testing.T) {
	s := newSite(t)
	s.listen("lnet serve $P --nid $B@tcp,$C@tcp1 --forward")
	s.write("lnet.conf", "route:\n  - net: tcp\n    gateway: $C@tcp1\n")
	s.write("lustre.conf", "options lnet accept_port=$PORT")
	receiver := s.listen("lnet recv --timeout 2m --nid $A@tcp --config lustre.conf")
	s.want("echo routed | "+send+"--config lnet.conf", exitOK)
	s.ends(receiver, exitOK, `\Arouted\n`)
}

// beginTransfer returns once data has reached the receiver's file, whose old
// contents must outlast the failure that follows. The sender never ends.
func (s *site) beginTransfer(recvFlags string) (sender, receiver *testproc.Process) {
	s.write("out", "old")
	s.want("mkfifo in", exitOK)
	receiver = s.listen(recv + "-o out " + recvFlags)
	sender = s.start(send + "in")
	// The sender reads only after its offer was granted, and no pipe holds this much.
	s.start("exec >in; head -c 3000000 /dev/zero; echo written >&2; sleep 600").WaitFor(s.T, "written")
	s.Cleanup(func() { s.want("cat out; ls -A", exitOK, `\Aoldin\nout\n\z`) })
	return sender, receiver
}

func TestKilledSender(t *testing.T) {
	s := newSite(t)
	sender, receiver := s.beginTransfer("--timeout 3s")
	sender.Signal(syscall.SIGKILL)
	s.ends(receiver, exitFailure, "nothing came from 127.0.0.1@tcp for 3s")
}

func TestKilledReceiver(t *testing.T) {
	s := newSite(t)
	sender, receiver := s.beginTransfer("")
	receiver.Signal(syscall.SIGKILL)
	s.ends(sender, exitFailure, "the receiver has gone")
}

func TestSIGTERMToTheSender(t *testing.T) {
	s := newSite(t)
	sender, receiver := s.beginTransfer("--timeout 20s")
	s.ends(stopped(sender), exitFailure, `interrupted \(sent .* to $A@tcp in `)
	s.ends(receiver, exitFailure, "the sender gave up: interrupted|nothing came") // its last words are bounded
}

func TestSIGTERMToTheReceiver(t *testing.T) {
	s := newSite(t)
	sender, receiver := s.beginTransfer("")
	s.ends(stopped(receiver), exitFailure, `interrupted \(received `)
	s.ends(sender, exitFailure, "ended the transfer: interrupted|has gone")
}

func TestOutputThatFails(t *testing.T) {
	s := newSite(t)
	for line, cause := range map[string]string{
		recv + "-o /dev/full":                                "no space left on device",
		"ulimit -f 100; " + recv + "-o out":                  "write out: file too large",
		"(" + recv + "; echo $? >status) | head -c 1 >first": "broken pipe",
	} {
		receiver := s.listen(line)
		s.want(send+"/dev/zero", exitFailure, "$A@tcp ended the transfer: .*"+cause)
		s.matches(receiver.Wait(t).Stderr, "^lnet recv: .*"+cause)
	}
	s.want("cat status; ls -A", exitOK, `\A1\nfirst\nstatus\n\z`)
}

func TestFullDiskUnderRecv(t *testing.T) {
	s := newSite(t)
	s = s.on(nstest.New(t).Host(t, "a").Launcher, 0)
	s.want("mkdir /run/disk && mount -t tmpfs -o size=1m disk /run/disk && echo old >/run/disk/out", exitOK)
	receiver := s.listen(recv + "-o /run/disk/out")
	s.want(send+"/dev/zero", exitFailure, "no space left on device")
	s.ends(receiver, exitFailure, "write /run/disk/out: no space left on device")
	s.want("cd /run/disk; head -c 900000 /dev/zero >room && cat out && ls -A", exitOK, `\Aold\nout\nroom\n\z`)
}

func TestTerminalGetsABarAndNoEscapes(t *testing.T) {
	testenv.NeedTool(t, "script")
	s := newSite(t)
	s.write("in", "red \x1b[31m\xff\n")
	receiver := s.listen("script -qec '" + recv + "' /dev/null")
	s.want("script -qec '"+send+"in' /dev/null", exitOK, `0% \|`, "verified")
	s.ends(receiver, exitOK, `red \\x1b\[31m\\xff`, "!\x1b")
}

func TestRawPutAndGet(t *testing.T) {
	s := newSite(t)
	port, _ := strconv.Atoi(s.names.Replace("$PORT"))
	node, err := transport.New(t.Context(), transport.Config{
		Listen: true, Interfaces: []transport.Interface{{NID: wire.MustParseNID(s.names.Replace("$A@tcp")), Driver: &tcp.Driver{Port: port}}},
	})
	if err != nil {
		t.Fatal(err)
	}
	defer node.Close()
	hdrData := make(chan uint64, 16)
	if _, err := node.Attach(transport.Buffer{
		Portal: 40, MatchBits: 0x1234, Data: []byte("........"), Handler: func(e *transport.Event) { hdrData <- e.HdrData },
		Options: transport.OpPut | transport.OpGet | transport.Truncate | transport.ManageRemote,
	}); err != nil {
		t.Fatal(err)
	}
	const get = "lnet get $P --timeout 2m $A@tcp --portal 40 --match 4660 "
	s.want("printf 'hi\\033there' | "+send+"--portal 40 --match 0x1234 --offset 2 --hdr-data 7", exitOK, "$A@tcp stored 6 of 8 bytes")
	if got := <-hdrData; got != 7 {
		t.Errorf("header data %d", got)
	}
	s.want(get+"--length 1K", exitOK, `\A\.\.hi\x1bthe\z`)
	s.wantKeys(s.want(get+"--length 2 --offset 2 --json", exitOK, `"data": "aGk="`), "nid ok length data error")
	s.eventually(get+"--length 1 --match 5 --timeout 300ms; echo status $?", "^lnet get: $A@tcp: response: .*check --portal and --match", "status 1")
	s.want(send+"--portal 0 --match 0x8000000000000000", exitUsage, "portal 0 belongs to LNet")
	if err := os.WriteFile(filepath.Join(s.dir, "big"), make([]byte, wire.MTU+1), 0o600); err != nil {
		t.Fatal(err)
	}
	s.want(send+"big --portal 40 --match 1", exitUsage, "at most 1 MiB")
}
