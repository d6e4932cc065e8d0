package fleet

import (
	"strings"
	"testing"
)

func TestFromSlurm(t *testing.T) {
	t.Setenv("PATH", t.TempDir()) // without scontrol, a name is its own address
	env := map[string]string{"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "1", "SLURM_PROCID": "2", "SLURM_STEP_NODELIST": "n[1-3]"}
	getenv := func(name string) string { return env[name] }
	if job, err := FromSlurm(getenv); job != nil || err != nil {
		t.Errorf("in a batch script: %v, %v", job, err)
	}
	env["SLURM_STEP_NUM_TASKS"] = "3"
	if job, err := FromSlurm(getenv); err != nil || job.Rank != 2 || job.LeaderAddress(t.Context()) != "n1:20227" {
		t.Errorf("got %+v, %v", job, err)
	}
	env["SLURM_STEP_NUM_TASKS"] = "6"
	if _, err := FromSlurm(getenv); err == nil || !strings.Contains(err.Error(), "--ntasks-per-node=1") {
		t.Errorf("two tasks a host: %v", err)
	}
	env["SLURM_PTY_PORT"] = "40000"
	if job, err := FromSlurm(getenv); job != nil || err != nil {
		t.Errorf("in the shell of srun --pty: %v, %v", job, err)
	}
}
