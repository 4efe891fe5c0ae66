<!-- A quadruped of 12 kg with three joints in each leg. x points forward, y left and z up. -->
<mujoco model="quadruped">
  <compiler angle="radian"/>
  <option timestep="0.01" integrator="implicitfast" tolerance="1e-5"/>
  <visual>
    <headlight ambient="0.5 0.5 0.5" diffuse="0.4 0.4 0.4"/>
    <quality shadowsize="1024" offsamples="2"/>
  </visual>
  <asset>
    <texture type="skybox" builtin="flat" rgb1="0.85 0.9 0.95" rgb2="0.85 0.9 0.95" width="8" height="8"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.75 0.75 0.75" rgb2="0.6 0.6 0.62" width="128" height="128"/>
    <material name="tiles" texture="tiles" texrepeat="2 2" texuniform="true"/>
  </asset>
  <default>
    <!-- Only the feet touch the ground. An episode ends before the trunk would. -->
    <geom type="capsule" contype="0" conaffinity="0" rgba="0.2 0.22 0.26 1"/>
    <joint axis="0 1 0" damping="0.7" armature="0.01"/>
    <position kp="35" forcerange="-24 24"/>
    <default class="hip"><joint axis="1 0 0" range="-0.8 0.8"/><geom size="0.04 0.02" zaxis="1 0 0" mass="0.6"/></default>
    <default class="thigh"><joint range="-0.7 2.5"/><geom size="0.022" fromto="0 0 0 0 0 -0.21" mass="0.9"/></default>
    <default class="calf"><joint range="-2.7 -0.6"/><geom size="0.012" fromto="0 0 0 0 0 -0.21" mass="0.15"/></default>
    <default class="foot"><geom type="sphere" size="0.022" pos="0 0 -0.21" mass="0.05" contype="1" friction="0.9"/></default>
  </default>
  <worldbody>
    <light directional="true" pos="0 0 4" dir="0.2 0.3 -1" diffuse="0.4 0.4 0.4" castshadow="false"/>
    <geom type="plane" size="20 20 1" material="tiles" rgba="1 1 1 1" conaffinity="1" friction="0.9"/>
    <body name="trunk">
      <freejoint/>
      <geom type="box" size="0.19 0.06 0.05" mass="5" rgba="0.9 0.5 0.1 1"/>
      <geom type="box" size="0.03 0.04 0.03" pos="0.22 0 0.02" mass="0.2"/>
      <body pos="0.19 0.05 0">
        <joint name="fl_hip" class="hip"/><geom class="hip"/>
        <body pos="0 0.08 0">
          <joint name="fl_thigh" class="thigh"/><geom class="thigh"/>
          <body pos="0 0 -0.21">
            <joint name="fl_calf" class="calf"/><geom class="calf"/><geom name="fl" class="foot"/>
          </body>
        </body>
      </body>
      <body pos="0.19 -0.05 0">
        <joint name="fr_hip" class="hip"/><geom class="hip"/>
        <body pos="0 -0.08 0">
          <joint name="fr_thigh" class="thigh"/><geom class="thigh"/>
          <body pos="0 0 -0.21">
            <joint name="fr_calf" class="calf"/><geom class="calf"/><geom name="fr" class="foot"/>
          </body>
        </body>
      </body>
      <body pos="-0.19 0.05 0">
        <joint name="rl_hip" class="hip"/><geom class="hip"/>
        <body pos="0 0.08 0">
          <joint name="rl_thigh" class="thigh"/><geom class="thigh"/>
          <body pos="0 0 -0.21">
            <joint name="rl_calf" class="calf"/><geom class="calf"/><geom name="rl" class="foot"/>
          </body>
        </body>
      </body>
      <body pos="-0.19 -0.05 0">
        <joint name="rr_hip" class="hip"/><geom class="hip"/>
        <body pos="0 -0.08 0">
          <joint name="rr_thigh" class="thigh"/><geom class="thigh"/>
          <body pos="0 0 -0.21">
            <joint name="rr_calf" class="calf"/><geom class="calf"/><geom name="rr" class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position joint="fl_hip"/><position joint="fl_thigh"/><position joint="fl_calf"/>
    <position joint="fr_hip"/><position joint="fr_thigh"/><position joint="fr_calf"/>
    <position joint="rl_hip"/><position joint="rl_thigh"/><position joint="rl_calf"/>
    <position joint="rr_hip"/><position joint="rr_thigh"/><position joint="rr_calf"/>
  </actuator>
  <sensor>
    <framepos objtype="geom" objname="fl"/>
    <framepos objtype="geom" objname="fr"/>
    <framepos objtype="geom" objname="rl"/>
    <framepos objtype="geom" objname="rr"/>
  </sensor>
</mujoco>
