<system version="1">
  <cpu host_hash="0x2642738b31ec009f" numaid="-1" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143">
    <pci busid="0000:00:06.0" class="0x030200" vendor="0x10de" device="0x2330" subsystem_vendor="0x10de" subsystem_device="0x16c1" link_speed="32.0 GT/s PCIe" link_width="0">
      <gpu dev="0" sm="90" rank="0" gdr="1"/>
    </pci>
    <nic>
      <net name="mgmt0" dev="0" latency="0" speed="10000" port="0" guid="0x0" maxconn="65536" gdr="0"/>
      <net name="rail0" dev="1" latency="0" speed="10000" port="0" guid="0x1" maxconn="65536" gdr="0"/>
      <net name="rail1" dev="2" latency="0" speed="10000" port="0" guid="0x2" maxconn="65536" gdr="0"/>
      <net name="rail2" dev="3" latency="0" speed="10000" port="0" guid="0x3" maxconn="65536" gdr="0"/>
    </nic>
  </cpu>
</system>
