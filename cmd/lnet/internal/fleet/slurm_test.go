package fleet

import (
	"strings"
	"testing"
)

func TestExpandHosts(t *testing.T) {
	for list, want := range map[string]string{
		"a": "a", "n[08-10,12],b": "n08 n09 n10 n12 b", "r[1-2]n[1-2]-ib": "r1n1-ib r1n2-ib r2n1-ib r2n2-ib",
		"": "", "a,": "", "n[1-": "", "n[2-1]": "", "n[]": "", "n[0-999][0-999]": "", "n[0-4000000000]": "",
	} {
		if hosts, err := expandHosts(list); strings.Join(hosts, " ") != want || (err != nil) != (want == "") {
			t.Errorf("%q: got %v, %v", list, hosts, err)
		}
	}
}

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

func FuzzExpandHosts(f *testing.F) {
	f.Add("a,r[1-2]n[08-10,12]")
	f.Fuzz(func(t *testing.T, list string) {
		if hosts, err := expandHosts(list[:min(len(list), 200)]); err == nil && (len(hosts) == 0 || len(hosts) > maxHosts) {
			t.Errorf("%d hosts", len(hosts))
		}
	})
}
