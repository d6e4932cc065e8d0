//go:build !race

package sock

func noteSend()    {}
func noteReceive() {}
