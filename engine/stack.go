package main

import "runtime"

// growStack makes room for netstack's calls while a goroutine's stack is shallow. Go would grow it several times, and walk
// dozens of frames each time.
//
//go:noinline
func growStack() {
	var room [8 << 10]byte
	runtime.KeepAlive(&room)
}
