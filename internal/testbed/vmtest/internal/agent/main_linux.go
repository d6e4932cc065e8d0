// Agent is process 1 of a guest. It runs programs at the host's request.
package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/vmtest/internal/protocol"
)

type agent struct {
	sending sync.Mutex
	events  *json.Encoder

	running sync.Map // request ID -> process group
}

func main() {
	// It mounts over / and sets the clock.
	if os.Getpid() != 1 {
		log.Fatal("the agent runs only as process 1 of a guest")
	}
	port, err := boot()
	if err != nil {
		log.Fatal(err)
	}
	a := &agent{events: json.NewEncoder(port)}
	a.exit(0, 0, nil)
	for requests := json.NewDecoder(port); ; {
		var r protocol.Request
		if err := requests.Decode(&r); err != nil {
			log.Fatal(err)
		}
		a.handle(r)
	}
}

func (a *agent) handle(r protocol.Request) {
	switch {
	case r.Resume != nil:
		a.exit(r.ID, 0, resume(r.Resume))
	case r.Start != nil:
		if err := a.start(r.ID, r.Start); err != nil {
			a.exit(r.ID, 0, err)
		}
	case r.Signal != nil:
		if group, ok := a.running.Load(r.ID); ok {
			_ = syscall.Kill(-group.(int), syscall.Signal(*r.Signal)) // it may just have ended
		}
	}
}

func (a *agent) start(id int, s *protocol.Start) error {
	// The shell searches the command's own PATH.
	cmd := exec.Command("/bin/sh", append([]string{"-c", `exec "$@"`, "sh"}, s.Args...)...)
	cmd.Env, cmd.Dir = s.Env, s.Dir
	if s.Stdin != nil {
		cmd.Stdin = bytes.NewReader(s.Stdin)
	}
	cmd.Stdout = writerFunc(func(b []byte) { a.send(protocol.Event{ID: id, Stdout: b}) })
	cmd.Stderr = writerFunc(func(b []byte) { a.send(protocol.Event{ID: id, Stderr: b}) })
	cmd.WaitDelay = 30 * time.Second
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if s.UID != 0 {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: uint32(s.UID), Gid: uint32(s.UID)}
		cmd.Dir = "/"
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	a.running.Store(id, cmd.Process.Pid)
	go func() {
		_ = cmd.Wait() // the status says it all
		a.running.Delete(id)
		status := cmd.ProcessState.Sys().(syscall.WaitStatus)
		if status.Signaled() {
			a.exit(id, 128+int(status.Signal()), nil)
		} else {
			a.exit(id, status.ExitStatus(), nil)
		}
	}()
	return nil
}

// exit ends a request, as a shell would end a command that it could not run
// if err is set.
func (a *agent) exit(id, status int, err error) {
	e := protocol.Event{ID: id, Exit: &status}
	if err != nil {
		status, e.Stderr = 127, fmt.Appendln(nil, err)
	}
	a.send(e)
}

func (a *agent) send(e protocol.Event) {
	a.sending.Lock()
	defer a.sending.Unlock()
	if err := a.events.Encode(e); err != nil {
		log.Fatal(err)
	}
}

type writerFunc func([]byte)

func (f writerFunc) Write(b []byte) (int, error) {
	f(b)
	return len(b), nil
}
