package clientnode

import "testing"

func TestResolve(t *testing.T) {
	for source, want := range map[string]string{
		"localhost@tcp": "127.0.0.1@tcp",
		"fd00::a@tcp1,localhost@o2ib2:localhost@tcp:/lab/a:b@tcp": "fd00::a@tcp1,127.0.0.1@o2ib2:127.0.0.1@tcp:/lab/a:b@tcp",
		"0xa@gni:127.0.0@tcp": "0xa@gni:127.0.0@tcp",
	} {
		if got, err := Resolve(t.Context(), source); got != want || err != nil {
			t.Errorf("%s gave %s, %v", source, got, err)
		}
	}
}
