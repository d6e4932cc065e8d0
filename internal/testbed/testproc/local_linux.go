package testproc

import (
	"bytes"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"syscall"
	"time"
)

// Local launches programs on the machine itself, as the test's own user unless
// Command.UID names another.
var Local Launcher = func(c Command) (*Process, error) { return Fork("local", c, localThread()) }

// localThread runs jobs on a thread that lasts as long as the process.
var localThread = sync.OnceValue(func() chan<- func() {
	jobs := make(chan func())
	go func() {
		runtime.LockOSThread()
		for job := range jobs {
			job()
		}
	}()
	return jobs
})

// Fork starts a command from the thread that takes the jobs, and is killed when that
// ends. It inherits files as descriptors 3 and up.
func Fork(machine string, c Command, jobs chan<- func(), files ...*os.File) (*Process, error) {
	cmd := exec.Command(c.Args[0], c.Args[1:]...)
	p := NewProcess(Describe(machine, c.Args), func(sig syscall.Signal) {
		_ = syscall.Kill(-cmd.Process.Pid, sig) // it may just have ended
	})
	cmd.Dir, _ = os.Getwd()
	cmd.Env = append(os.Environ(), c.Env...)
	cmd.Stdout, cmd.Stderr = p.Writers()
	if c.Stdin != nil {
		cmd.Stdin = bytes.NewReader(c.Stdin)
	}
	cmd.ExtraFiles = files
	cmd.WaitDelay = 30 * time.Second
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	if c.UID != 0 {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: uint32(c.UID), Gid: uint32(c.UID)}
		cmd.Dir = "/" // the user may have no right to the test's directory
	}
	started := make(chan error)
	jobs <- func() { started <- cmd.Start() }
	if err := <-started; err != nil {
		return nil, err
	}
	go func() {
		_ = cmd.Wait() // the status says it all
		p.Exited(Status(cmd.ProcessState.Sys().(syscall.WaitStatus)))
	}()
	return p, nil
}
